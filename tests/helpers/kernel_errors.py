import torch

# What a kernel's std::invalid_argument becomes when torch, and not the accelerator, made the call.
KernelValueError = RuntimeError if torch.__version__ >= "2.15" else ValueError
