# One GPU, or an error.
accelerator: gpu
distributed: false
devices: null
num_nodes: null
timeout: 600
