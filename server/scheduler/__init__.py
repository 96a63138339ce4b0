"""Decides what each step computes and which cache pages it uses. Knows nothing of tensors."""
