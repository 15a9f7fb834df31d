add_kernels(bench-kernels)

# The command finds these beside the GPU back ends at run time, by its own version.
foreach(runtime cuda hip)
  if(TARGET bench-kernels-${runtime})
    add_library(gdactl-${runtime}-bench MODULE kernels.h)
    set_target_properties(gdactl-${runtime}-bench PROPERTIES
      LINKER_LANGUAGE C SUFFIX .so.${PROJECT_VERSION})
    target_link_libraries(gdactl-${runtime}-bench PRIVATE bench-kernels-${runtime})
    target_link_options(gdactl-${runtime}-bench PRIVATE LINKER:--undefined=gda_bench_kernels)
    install(TARGETS gdactl-${runtime}-bench DESTINATION ${CMAKE_INSTALL_LIBDIR})
  endif()
endforeach()
