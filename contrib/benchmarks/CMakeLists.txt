if(TARGET MPI::MPI_C)
  add_executable(versus-mpi versus_mpi.c)
  target_link_libraries(versus-mpi PRIVATE gdactl-dataplane MPI::MPI_C)
endif()

if(GDA_HAS_CUDA)
  add_executable(nccl-sweep nccl_sweep.cu)
  target_link_libraries(nccl-sweep PRIVATE gdactl-nccl CUDA::cudart_static Threads::Threads)
endif()
