# On each machine, add --machine_rank N --main_process_ip HOST to `accelerate launch`.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 2
num_processes: 16
main_process_port: 29500
