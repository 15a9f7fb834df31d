if(TARGET MPI::MPI_C)
  add_executable(versus-mpi versus_mpi.c)
  target_link_libraries(versus-mpi PRIVATE gdactl-dataplane MPI::MPI_C)
endif()
