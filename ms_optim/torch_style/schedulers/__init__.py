"""The schedulers that `torch_style.lr_scheduler` exports."""
