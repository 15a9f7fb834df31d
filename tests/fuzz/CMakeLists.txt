# With clang and GDA_SANITIZE=fuzzer-no-link,address,undefined these are libFuzzer programs.
# Either way, the tests run them on their seeds.
function(add_fuzzer name reader seed)
  add_executable(fuzz-${name} reader.c)
  target_compile_definitions(fuzz-${name} PRIVATE READER=${reader})
  target_link_libraries(fuzz-${name} PRIVATE cli-core)
  if(GDA_SANITIZE MATCHES "fuzzer")
    target_link_options(fuzz-${name} PRIVATE -fsanitize=fuzzer)
  else()
    target_sources(fuzz-${name} PRIVATE replay.c)
  endif()
  gda_add_test(fuzz-${name} fuzz-${name} ${PROJECT_SOURCE_DIR}/tests/topology/files/${seed})
endfunction()

add_fuzzer(yaml topo_read_yaml cluster.yaml)
add_fuzzer(nccl topo_read_xml nccl.xml)
add_fuzzer(hwloc topo_read_xml hwloc.xml)
add_fuzzer(smi topo_read_smi smi.txt)
add_fuzzer(rocm-smi topo_read_rocm_smi rocm-smi.txt)
