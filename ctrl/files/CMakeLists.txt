pkg_check_modules(YAML REQUIRED IMPORTED_TARGET GLOBAL yaml-0.1)

add_library(ctrl-files STATIC arena.c hostlist.c load.c text.c yaml_parse.c yaml_values.c)
target_link_libraries(ctrl-files PRIVATE PkgConfig::YAML)
