pkg_check_modules(EXPAT REQUIRED IMPORTED_TARGET expat)
pkg_check_modules(HWLOC REQUIRED IMPORTED_TARGET hwloc>=2.1)
pkg_check_modules(IBVERBS REQUIRED libibverbs) # for its headers

add_library(ctrl-topology STATIC
  build.c cpus.c gpu_links.c model.c names.c
  paste.c read.c read_hwloc.c read_hwloc_links.c read_nccl.c read_rocm_smi.c read_smi.c read_yaml.c
  write_yaml.c xml.c
  discover.c discover_kfd.c discover_nvml.c discover_ports.c discover_tree.c
  overlay.c sysfs.c visible.c
  diff.c diff_links.c explain.c map.c place.c rails.c
  doctor.c doctor_drivers.c doctor_gpus.c doctor_pcie.c doctor_ports.c)
target_link_libraries(ctrl-topology
  PUBLIC ctrl-files PkgConfig::HWLOC
  PRIVATE PkgConfig::EXPAT PkgConfig::YAML ${CMAKE_DL_LIBS})
target_include_directories(ctrl-topology SYSTEM PRIVATE ${IBVERBS_INCLUDE_DIRS})
