# A whole model on every rank. With no GPU, the ranks run on the CPU.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: auto  # one for each GPU
mixed_precision: "no"
