gda_add_suite(job-units SOURCES units.c LIBRARIES cli-core)

add_executable(test-job-service service.c)
target_link_libraries(test-job-service PRIVATE test-ranks ctrl-client)
gda_add_test(job-service test-job-service host threads)
if(NOT GDA_SANITIZE) # whose run-times do not let a process with threads fork
  gda_add_test(job-service-forked test-job-service host processes jobs_in_one_process_stay_apart)
endif()

add_executable(test-job-tree tree.c)
target_link_libraries(test-job-tree PRIVATE test-ranks ctrl-client)
gda_add_nic_test(job-tree COMMAND test-job-tree host threads)

if(NOT GDA_SANITIZE)
  add_executable(job-scale scale.c)
  target_link_libraries(job-scale PRIVATE ctrl-client)
  target_link_options(job-scale PRIVATE LINKER:--wrap=send)
  gda_add_test(job-scale job-scale independent 136)
  gda_add_nic_test(job-scale-rdma COMMAND env GDA_NICS=mlx5_0 $<TARGET_FILE:job-scale> create 24)
endif()

add_executable(job-subject subject.c)
target_link_libraries(job-subject PRIVATE gdactl-ctrl dataplane-base rt)

add_executable(job-scripted scripted.c)
target_link_libraries(job-scripted PRIVATE gdactl-ctrl dataplane-base)

# add_job_test(NAME [ARGUMENT...]) registers test_NAME.py.
function(add_job_test name)
  gda_add_test(job-${name} ${wrapper} /usr/bin/python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/test_${name}.py
    $<TARGET_FILE:gdactl> $<TARGET_FILE:job-subject> ${ARGN})
  set_property(TEST job-${name} APPEND PROPERTY ENVIRONMENT_MODIFICATION
    PYTHONPATH=path_list_append:${PROJECT_SOURCE_DIR}/tests/topology) # for its made-up machines
endfunction()

# Each sanitizer gets the tests that it can add to: chaos reaches the code that failures does.
add_job_test(join)
add_job_test(run)
add_job_test(independent 3)
if(NOT GDA_SANITIZE STREQUAL thread)
  foreach(name files pairs status)
    add_job_test(${name})
  endforeach()
endif()
set(paths mapped tcp copy verbs direct)
# On copy, TSan cannot follow an order that goes from this process's engine through another process.
if(GDA_SANITIZE STREQUAL thread)
  list(REMOVE_ITEM paths copy)
endif()
add_job_test(chaos 3 1 ${paths})
gda_use_nic_model(job-chaos)
if(NOT GDA_SANITIZE)
  add_job_test(failures)
  add_job_test(limits)
  add_job_test(networks)
  add_job_test(many)
  add_job_test(tree_deaths 97)
  add_executable(job-live-hosts live_hosts.c)
  target_link_libraries(job-live-hosts PRIVATE cli-core)
  add_job_test(slurm)
  pkg_check_modules(OMPI QUIET IMPORTED_TARGET ompi-c)
  if(OMPI_FOUND AND NOT CMAKE_CROSSCOMPILING)
    add_executable(job-with-mpi with_mpi.c)
    target_link_libraries(job-with-mpi PRIVATE gdactl-ctrl PkgConfig::OMPI)
    add_executable(job-on-links on_links.c)
    target_link_libraries(job-on-links PRIVATE gdactl-dataplane PkgConfig::OMPI)
  endif()
  add_job_test(acceptance)
  add_job_test(hosts)
  add_job_test(mpi)
endif()

set(wrapper ${PROJECT_SOURCE_DIR}/tests/support/with-mps)
add_job_test(gpu)
set_tests_properties(job-gpu PROPERTIES LABELS gpu RESOURCE_LOCK gpu)
