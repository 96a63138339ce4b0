"""Constants of the sampling noise, which every back end computes alike.

bits = mix(mix(token + low half of the key) ^ high half of the key), in 32-bit unsigned arithmetic,
where mix is MurmurHash3's finaliser. The top 23 bits give a uniform number strictly inside (0, 1),
and the noise is its Gumbel transform.
"""

MIX_FIRST = 0x85EBCA6B
MIX_SECOND = 0xC2B2AE35
DROPPED_BITS = 9
UNIFORM_STEP = 2.0**-23
