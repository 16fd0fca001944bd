"""Sends what a program asks of CUDA to the device that this machine has.

`sources` starts with the interpreter; `activate` and all that it imports wait for torch.
"""
