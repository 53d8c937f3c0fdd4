# The ranks that torchrun or srun started; with neither, every GPU, or two CPU processes.
accelerator: auto
distributed: true
devices: null
num_nodes: null
timeout: 600
