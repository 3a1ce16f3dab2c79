# Parameters, gradients and optimiser state sharded by PyTorch.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: auto  # one for each GPU
mixed_precision: "no"
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: false
  fsdp_offload_params: false
