set(WITH_MPS ${PROJECT_SOURCE_DIR}/tests/support/with-mps)
set(NCCL ${PROJECT_SOURCE_DIR}/contrib/nccl)

add_library(fake-libamdhip64 MODULE fake_hip.c)

gda_add_suite(nccl-units
  SOURCES units.c ${NCCL}/conf.c ${NCCL}/gpu.c ${NCCL}/interfaces.c ${NCCL}/report.c
    ${NCCL}/settings.c ${PROJECT_SOURCE_DIR}/dataplane/base/interfaces.c
  LIBRARIES ctrl-files dataplane-base gdactl-dataplane ${CMAKE_DL_LIBS})
add_dependencies(test-nccl-units fake-libamdhip64)
target_include_directories(test-nccl-units
  PRIVATE ${NCCL}/include ${PROJECT_SOURCE_DIR}/ctrl/include)
target_compile_definitions(test-nccl-units PRIVATE getifaddrs=fake_list freeifaddrs=fake_free
  NIC_MODEL="${GDA_NIC_MODEL_DIR}" FAKE_HIP="$<TARGET_FILE:fake-libamdhip64>")

foreach(name ranks alone fallback)
  add_executable(test-nccl-${name} ${name}.c rig.c)
endforeach()
target_sources(test-nccl-ranks PRIVATE failures.c)
target_link_libraries(test-nccl-ranks PRIVATE test-ranks gdactl-nccl)
target_link_libraries(test-nccl-fallback PRIVATE test-ranks gdactl-nccl)
gda_add_nic_test(nccl-fallback SETTINGS LINK=roce,ib COMMAND test-nccl-fallback host threads)
# RCCL's library has all of NCCL's calls, so this tests both.
target_link_libraries(test-nccl-alone PRIVATE test-ranks gdactl-rccl ${CMAKE_DL_LIBS})
foreach(memory host gpu)
  gda_add_test(nccl-alone-${memory} test-nccl-alone ${memory} threads)
  gda_add_test(nccl-threads-${memory} test-nccl-ranks ${memory} threads)
  gda_add_test(nccl-processes-${memory} ${WITH_MPS} $<TARGET_FILE:test-nccl-ranks> ${memory} processes)
endforeach()
gda_add_test(nccl-tree-host env GDA_BOOTSTRAP=tree GDA_TEAM_SIZE=2 $<TARGET_FILE:test-nccl-ranks> host
  threads fused)
set_tests_properties(nccl-alone-gpu nccl-threads-gpu nccl-processes-gpu
  PROPERTIES LABELS gpu RESOURCE_LOCK gpu)

add_executable(test-nccl-life life.c)
target_link_libraries(test-nccl-life PRIVATE gdactl-nccl gdactl-dataplane)
string(COMPARE NOTEQUAL "${GDA_SANITIZE}" "" sanitized)
gda_add_test(nccl-life test-nccl-life $<IF:${sanitized},4,2> 4)
# TSan would sleep for a second in each exit.
set_property(TEST nccl-life APPEND PROPERTY ENVIRONMENT_MODIFICATION
  "TSAN_OPTIONS=string_append::atexit_sleep_ms=0")

# installed.sh builds it again. Here it is only compiled, for the warnings and the linter.
add_library(nccl-program OBJECT program.c)
target_link_libraries(nccl-program PRIVATE gdactl-nccl)

if(NOT GDA_SANITIZE)
  gda_add_test(nccl-installed ${CMAKE_CURRENT_SOURCE_DIR}/installed.sh ${PROJECT_BINARY_DIR})
  set_tests_properties(nccl-installed PROPERTIES RESOURCE_LOCK install)
  gda_add_test(nccl-torch-import /usr/bin/python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/torch_import.py
    $<TARGET_FILE:gdactl> ${CMAKE_CURRENT_BINARY_DIR}/torch)
  foreach(name calls faults gpt2)
    gda_add_test(nccl-pytorch-${name} ${CMAKE_CURRENT_SOURCE_DIR}/pytorch.sh $<TARGET_FILE:gdactl>
      ${name})
    set_tests_properties(nccl-pytorch-${name} PROPERTIES LABELS gpu RESOURCE_LOCK gpu)
  endforeach()
endif()
