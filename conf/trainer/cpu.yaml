# The CPU, even if there is a GPU.
accelerator: cpu
distributed: false
devices: null
num_nodes: null
timeout: 600
