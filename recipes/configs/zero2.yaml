# Optimiser state and gradients sharded by DeepSpeed. Needs the extra mtrobust[deepspeed].
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: auto  # one for each GPU
mixed_precision: "no"
deepspeed_config:
  zero_stage: 2
  zero3_init_flag: false
  deepspeed_multinode_launcher: standard
