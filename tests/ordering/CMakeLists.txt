# These read what the compilers make of the sources, so they need no GPU, and no sanitizer adds to them.
if(GDA_SANITIZE)
  return()
endif()

function(add_ordering_test target compiler)
  gda_add_test(ordering-${target} /usr/bin/python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/test_ordering.py
    ${target} ${compiler})
  if(GDA_GPU_CHECKS_ONLY)
    set_property(TEST ordering-${target} PROPERTY ENVIRONMENT
      BUILT_KERNELS=${PROJECT_BINARY_DIR}/devkernels)
  endif()
endfunction()

add_ordering_test(cpu ${CMAKE_C_COMPILER})
if(GDA_HAS_CUDA)
  add_ordering_test(cuda ${CMAKE_CUDA_COMPILER})
endif()
if(GDA_HAS_HIP)
  add_ordering_test(hip ${GDA_HIPCC})
endif()
