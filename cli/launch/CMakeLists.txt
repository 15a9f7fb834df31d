target_sources(cli-core PRIVATE
  commands.c fanout.c job_file.c launcher.c output.c plan.c process_tree.c root_cause.c spawn.c
  start.c)
target_link_libraries(cli-core PUBLIC ctrl-client PRIVATE util)
