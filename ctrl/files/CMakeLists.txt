add_library(ctrl-files STATIC text.c)
