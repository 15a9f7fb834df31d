add_library(device-headers INTERFACE)
target_include_directories(device-headers INTERFACE include)

# A reduction's bits must not depend on the target, so no compiler may fuse a multiply and an add.
add_library(kernels-cpu STATIC kernels.c cpu/launch.c cpu/dispatch.c cpu/reduce.c)
target_link_libraries(kernels-cpu PUBLIC device-headers Threads::Threads)
set(REDUCER_FLAGS -ffp-contract=off -fno-trapping-math $<$<NOT:$<CONFIG:Debug>>:-O3>)
target_compile_options(kernels-cpu PRIVATE ${REDUCER_FLAGS})

function(add_reducer name)
  add_library(reduce-${name} OBJECT cpu/reduce.c)
  target_link_libraries(reduce-${name} PRIVATE device-headers)
  target_compile_definitions(reduce-${name} PRIVATE GDA_REDUCER=gda_reduce_${name})
  target_compile_options(reduce-${name} PRIVATE ${REDUCER_FLAGS} -mf16c ${ARGN})
  target_sources(kernels-cpu PRIVATE $<TARGET_OBJECTS:reduce-${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_reducer(avx2 -mavx2)
  add_reducer(avx512 -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
endif()

if(GDA_HAS_CUDA)
  add_library(kernels-cuda STATIC gpu/kernels.cu)
  target_link_libraries(kernels-cuda PUBLIC device-headers CUDA::cudart_static)
  target_compile_options(kernels-cuda PRIVATE --fmad=false)
endif()

if(GDA_HAS_HIP)
  gda_hip_object(HIP_KERNELS gpu/kernels.cu -ffp-contract=off -fno-gpu-flush-denormals-to-zero)
  add_library(kernels-hip STATIC ${HIP_KERNELS})
  set_target_properties(kernels-hip PROPERTIES LINKER_LANGUAGE C)
  target_link_libraries(kernels-hip PUBLIC device-headers hip-runtime)
endif()
