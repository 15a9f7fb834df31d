target_sources(cli-core PRIVATE
  carriers.c dry_run.c grid.c plan.c run.c
  family.c launcher.c output.c start.c verdict.c
  agent.c ranks.c
  query.c status.c views.c
  survey.c survey_doctor.c)
target_link_libraries(cli-core PRIVATE util Threads::Threads)
