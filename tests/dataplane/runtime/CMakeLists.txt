# The dataplane loads the back end that lies beside it. So each model has a folder, with a copy of
# the dataplane and a back end that is linked to the model and to the CPU's kernels.
function(add_model name header)
  find_path(MODEL_INCLUDE_${name} ${header}
    HINTS ${CUDAToolkit_INCLUDE_DIRS} ${GDA_HIP_INCLUDE} /usr/local/cuda/include /opt/rocm/include)
  if(NOT MODEL_INCLUDE_${name})
    message(STATUS "Leaving out the tests on a model of ${name}: ${header} was not found")
    return()
  endif()
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/${name})
  set(sources backend.c memory.c queue.c ${name}.c ${ARGN})
  list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/dataplane/backends/gpu/)
  add_library(model-${name} MODULE ${sources} devices.c idle.c mappings.c streams.c)
  target_include_directories(model-${name} SYSTEM PRIVATE ${MODEL_INCLUDE_${name}})
  target_compile_definitions(model-${name} PRIVATE GDA_GPU_BACKEND)
  target_link_libraries(model-${name} PRIVATE gdactl-dataplane kernels-cpu)
  set_target_properties(model-${name} PROPERTIES
    OUTPUT_NAME gdactl-${name} LIBRARY_OUTPUT_DIRECTORY ${folder})
  add_custom_command(TARGET model-${name} POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:gdactl-dataplane>
            ${folder}/$<TARGET_SONAME_FILE_NAME:gdactl-dataplane>)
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

add_model(cuda cuda_runtime_api.h allocator.c vmm.c)
if(TARGET model-cuda)
  target_sources(model-cuda PRIVATE driver.c)
  add_model_test(buffers cuda threads)
  add_model_test(buffers cuda processes)
  add_model_test(peer-access cuda threads with_nics_the_pairs_that_work_form_teams)
  # TSan cannot follow the proxy fallback between processes, and ASan takes long to fork.
  if(NOT GDA_SANITIZE)
    add_model_test(peer-access cuda processes)
  endif()
endif()

if(NOT GDA_SANITIZE STREQUAL thread)
  add_model(hip hip/hip_runtime_api.h)
endif()
if(TARGET model-hip)
  target_compile_definitions(model-hip PRIVATE GDA_HIP __HIP_PLATFORM_AMD__)
  add_model_test(peer-access hip processes gpus_that_all_reach_each_other_are_one_team
    without_nics_a_host_stays_one_team)
endif()
