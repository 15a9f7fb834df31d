target_sources(cli-core PRIVATE agent.c dry_run.c grid.c query.c run.c status.c views.c)

# TRANSITIONAL: cli/CMakeLists.txt takes these over.
target_sources(cli-core PRIVATE ../doctor/hosts.c ../topology/hosts.c)
