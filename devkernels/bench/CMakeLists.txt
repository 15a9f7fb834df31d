add_kernels(bench-kernels)

# The command finds these beside the GPU back ends at run time, and nothing links to them.
foreach(runtime cuda hip)
  if(TARGET bench-kernels-${runtime})
    add_library(gdactl-${runtime}-bench MODULE kernels.h)
    set_target_properties(gdactl-${runtime}-bench PROPERTIES LINKER_LANGUAGE C)
    target_link_libraries(gdactl-${runtime}-bench PRIVATE bench-kernels-${runtime})
    target_link_options(gdactl-${runtime}-bench PRIVATE LINKER:--undefined=bench_kernels)
    install(TARGETS gdactl-${runtime}-bench DESTINATION ${CMAKE_INSTALL_LIBDIR})
  endif()
endforeach()
