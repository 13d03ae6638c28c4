"""What runs beside the module, under the user's interpreter. Only these modules import PyTorch."""
