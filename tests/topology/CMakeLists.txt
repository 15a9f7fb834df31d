gda_add_suite(file-reading SOURCES reading.c LIBRARIES ctrl-files)
gda_add_suite(topology-mapping SOURCES mapping.c LIBRARIES ctrl-topology)

add_executable(join-probe join_probe.c ${PROJECT_SOURCE_DIR}/ctrl/client/join.c)
target_link_libraries(join-probe PRIVATE ctrl-client ctrl-topology)
target_link_options(join-probe PRIVATE
  LINKER:--wrap=gda_gpu_count,--wrap=gda_gpu_query,--wrap=gda_comm_create)

add_library(nvml-stand-in SHARED nvml.c)
set_target_properties(nvml-stand-in PROPERTIES
  OUTPUT_NAME nvidia-ml SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/nvml)

foreach(name discovery doctor files links schema shared views)
  gda_add_test(topology-${name} /usr/bin/python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/test_${name}.py
    $<TARGET_FILE:gdactl> $<TARGET_FILE:join-probe> $<TARGET_FILE_DIR:nvml-stand-in>)
endforeach()

gda_add_nic_test(topology-data-direct COMMAND /usr/bin/python3 -B
  ${CMAKE_CURRENT_SOURCE_DIR}/test_data_direct.py $<TARGET_FILE:gdactl>)
gda_add_nic_test(topology-doctor-agrees
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/agrees.sh $<TARGET_FILE:gdactl>)

gda_add_test(topology-gpu /usr/bin/python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/test_real_gpu.py
  $<TARGET_FILE:gdactl>)
set_tests_properties(topology-gpu PROPERTIES LABELS gpu RESOURCE_LOCK gpu)
