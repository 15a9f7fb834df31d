add_library(device-headers INTERFACE)
target_include_directories(device-headers INTERFACE include)

# A reduction's bits must not depend on the target, so no compiler may fuse a multiply and an add.
add_library(reducers-cpu STATIC primitives/reduce_copy_cpu.c primitives/reduce_cpu.c)
target_link_libraries(reducers-cpu PUBLIC device-headers)
set(REDUCER_FLAGS -ffp-contract=off -fno-trapping-math $<$<NOT:$<CONFIG:Debug>>:-O3>)
target_compile_options(reducers-cpu PRIVATE ${REDUCER_FLAGS})

function(add_reducer name)
  add_library(reduce-${name} OBJECT primitives/reduce_cpu.c)
  target_link_libraries(reduce-${name} PRIVATE device-headers)
  target_compile_definitions(reduce-${name} PRIVATE GDA_REDUCER=gda_reduce_${name})
  target_compile_options(reduce-${name} PRIVATE ${REDUCER_FLAGS} -mf16c ${ARGN})
  target_sources(reducers-cpu PRIVATE $<TARGET_OBJECTS:reduce-${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_reducer(avx2 -mavx2)
  add_reducer(avx512 -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
endif()

# Builds the static libraries NAME-cpu, NAME-cuda and NAME-hip from a folder's kernels.c.
function(add_kernels name)
  add_library(${name}-cpu STATIC kernels.c)
  target_link_libraries(${name}-cpu PUBLIC reducers-cpu)
  # Under a sanitizer, -O3 takes most of a minute to compile them.
  target_compile_options(${name}-cpu PRIVATE ${REDUCER_FLAGS} $<$<BOOL:${GDA_SANITIZE}>:-O1>)
  if(GDA_HAS_CUDA)
    add_library(${name}-cuda STATIC kernels.cu)
    target_link_libraries(${name}-cuda PUBLIC device-headers CUDA::cudart_static)
    target_compile_options(${name}-cuda PRIVATE --fmad=false)
  endif()
  if(GDA_HAS_HIP)
    gda_hip_object(object kernels.cu -ffp-contract=off -fno-gpu-flush-denormals-to-zero)
    add_library(${name}-hip STATIC ${object})
    set_target_properties(${name}-hip PROPERTIES LINKER_LANGUAGE C)
    target_link_libraries(${name}-hip PUBLIC device-headers hip-runtime)
  endif()
endfunction()

add_kernels(kernels)
target_sources(kernels-cpu PRIVATE cpu_launch.c)
target_link_libraries(kernels-cpu PUBLIC Threads::Threads)

if(GDA_TOOLS)
  add_subdirectory(bench)
endif()
