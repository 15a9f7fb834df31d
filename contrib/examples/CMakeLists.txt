function(add_example name source)
  add_executable(example-${name} ${source})
  target_link_libraries(example-${name} PRIVATE ${ARGN})
endfunction()

add_example(ping-pong ping_pong.c gdactl-ctrl)
add_example(cache-pages cache_pages.c gdactl-ctrl)

if(GDA_HAS_CUDA)
  # A source has one language in a folder, so CUDA gets this one under another name.
  file(CONFIGURE OUTPUT ping_pong.cu CONTENT "#include \"contrib/examples/ping_pong.c\"\n")
  add_example(ping-pong-cuda ${CMAKE_CURRENT_BINARY_DIR}/ping_pong.cu gdactl-ctrl CUDA::cudart_static)
endif()

if(TARGET MPI::MPI_C)
  add_example(with-mpi with_mpi.c gdactl-dataplane MPI::MPI_C)
endif()
