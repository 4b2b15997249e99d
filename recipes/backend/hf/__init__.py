"""Any causal language model of transformers, in the library's own class. `facts` needs neither NeMo nor Megatron."""
