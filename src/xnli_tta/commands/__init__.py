"""One typed function per command. They import torch only after checking their input."""
