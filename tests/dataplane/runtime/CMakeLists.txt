# The dataplane loads the back end that lies beside it. So each of these has a folder, with a copy of
# the dataplane and the back end's host code. More of that code's sources may follow.
function(add_back_end target folder name)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/${folder})
  set(sources backend.c memory.c queue.c ${name}.c ${ARGN})
  list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/dataplane/backends/gpu/)
  add_library(${target} MODULE ${sources})
  target_include_directories(${target} SYSTEM PRIVATE ${MODEL_INCLUDE_${name}})
  target_compile_definitions(${target} PRIVATE GDA_GPU_BACKEND)
  target_link_libraries(${target} PRIVATE gdactl-dataplane)
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME gdactl-${name} LIBRARY_OUTPUT_DIRECTORY ${folder})
  add_custom_command(TARGET ${target} POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:gdactl-dataplane>
            ${folder}/$<TARGET_SONAME_FILE_NAME:gdactl-dataplane>)
endfunction()

# A back end that is linked to the model and to the CPU's kernels.
function(add_model name header)
  find_path(MODEL_INCLUDE_${name} ${header}
    HINTS ${CUDAToolkit_INCLUDE_DIRS} ${GDA_HIP_INCLUDE} /usr/local/cuda/include /opt/rocm/include)
  if(NOT MODEL_INCLUDE_${name})
    message(STATUS "Leaving out the tests on a model of ${name}: ${header} was not found")
    return()
  endif()
  add_back_end(model-${name} ${name} ${name} ${ARGN})
  target_sources(model-${name} PRIVATE devices.c idle.c mappings.c streams.c)
  target_link_libraries(model-${name} PRIVATE kernels-cpu)
endfunction()

# Runs ../SUITE.c on a model, with ranks that are threads or processes. Cases may follow.
function(add_model_test suite name ranks)
  set(program test-${suite}-${name})
  if(NOT TARGET ${program})
    string(REPLACE - _ source ${suite}.c)
    add_executable(${program} ../${source})
    target_link_libraries(${program} PRIVATE test-stage)
    target_link_options(${program} BEFORE PRIVATE LINKER:-rpath,${CMAKE_CURRENT_BINARY_DIR}/${name})
    add_dependencies(${program} model-${name})
  endif()
  gda_add_test(${suite}-${name}-model-${ranks} $<TARGET_FILE:${program}> gpu ${ranks} ${ARGN})
endfunction()

add_model(cuda cuda_runtime_api.h allocator.c nvml.c vmm.c)
if(TARGET model-cuda)
  target_sources(model-cuda PRIVATE driver.c)
  add_library(model-nvml SHARED nvml.c)
  set_target_properties(model-nvml PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1
    C_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/cuda)
  # Loaded with the back end, so that dlopen finds it by name.
  target_link_libraries(model-cuda PRIVATE
    -Wl,--push-state,--no-as-needed model-nvml -Wl,--pop-state)
  add_model_test(buffers cuda threads)
  add_model_test(buffers cuda processes)
  add_model_test(peer-access cuda threads with_nics_the_pairs_that_work_form_teams)
  # TSan cannot follow the proxy fallback between processes, and ASan takes long to fork.
  if(NOT GDA_SANITIZE)
    add_model_test(peer-access cuda processes
      --except amd_gpus_that_need_an_hdp_flush_do_not_use_pcie)
  endif()
endif()

if(NOT GDA_SANITIZE STREQUAL thread)
  add_model(hip hip/hip_runtime_api.h)
endif()
if(TARGET model-hip)
  target_compile_definitions(model-hip PRIVATE GDA_HIP __HIP_PLATFORM_AMD__)
  add_model_test(peer-access hip processes gpus_that_all_reach_each_other_are_one_team
    without_nics_a_host_stays_one_team amd_gpus_that_need_an_hdp_flush_do_not_use_pcie)
endif()

# HIP's back end on an NVIDIA GPU, with CUDA's kernels.
if(TARGET model-hip AND GDA_HAS_CUDA)
  add_back_end(hip-over-cuda hip-over-cuda hip)
  target_sources(hip-over-cuda PRIVATE hip_over_cuda.c)
  target_compile_definitions(hip-over-cuda PRIVATE GDA_HIP __HIP_PLATFORM_AMD__)
  target_link_libraries(hip-over-cuda PRIVATE kernels-cuda Threads::Threads)
  target_link_options(hip-over-cuda PRIVATE LINKER:--exclude-libs,ALL)
endif()

# Runs a GPU test on that back end. PATH is for GDA_PATH.
function(add_hip_test name path)
  if(NOT TARGET hip-over-cuda)
    return()
  endif()
  set(dataplane $<TARGET_FILE_DIR:hip-over-cuda>/$<TARGET_SONAME_FILE_NAME:gdactl-dataplane>)
  gda_add_test(hip-${name}-${path} ${PROJECT_SOURCE_DIR}/tests/support/with-mps
    env GDA_PATH=${path} LD_PRELOAD=${dataplane} ${ARGN})
  set_tests_properties(hip-${name}-${path} PROPERTIES LABELS gpu RESOURCE_LOCK gpu)
  gda_use_nic_model(hip-${name}-${path})
endfunction()

foreach(path mapped copy tcp verbs direct)
  add_hip_test(conformance ${path} $<TARGET_FILE:gdactl-conformance> gpu threads)
endforeach()
add_hip_test(processes auto $<TARGET_FILE:gdactl-conformance> gpu processes)
add_hip_test(graphs mapped $<TARGET_FILE:test-cuda> gpu threads mapped
  calls_keep_their_order_across_streams_and_graphs)
