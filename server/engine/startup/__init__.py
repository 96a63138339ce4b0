"""From a config to a warm model: the device, the weights, the memory budget and the checks."""
