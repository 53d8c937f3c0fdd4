# One GPU if there is one, else the CPU.
accelerator: auto
distributed: false
devices: null
num_nodes: null
timeout: 600
