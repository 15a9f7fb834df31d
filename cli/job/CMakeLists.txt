target_sources(cli-core PRIVATE agent.c query.c relay.c run.c status.c views.c)
