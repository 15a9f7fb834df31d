# The headers are the reference, so each becomes a man page that its functions' names lead to.
# This runs at install time, with SOURCE, PAGES and GDA_VERSION set.

file(REMOVE_RECURSE ${PAGES})
file(GLOB headers ${SOURCE}/*/include/gdactl/*.h)
foreach(header ${headers})
  get_filename_component(name ${header} NAME_WE)
  file(READ ${header} text)
  string(REGEX MATCHALL "\nGDA_(API|DEVICE) [^(]*gda_[a-z0-9_]+\\(" declarations "${text}")
  foreach(declaration ${declarations})
    string(REGEX REPLACE ".*[ *\n]([a-z0-9_]+)\\($" "\\1" function "${declaration}")
    file(WRITE ${PAGES}/${function}.3 ".so man3/gdactl-${name}.3\n")
  endforeach()

  string(REPLACE "\\" "\\e" text "${text}")
  string(REPLACE "-" "\\-" text "${text}")
  string(REPLACE "\n" "\n\\&" text "${text}")
  file(WRITE ${PAGES}/gdactl-${name}.3
    ".TH GDACTL-${name} 3 \"\" \"gdactl ${GDA_VERSION}\"\n"
    ".SH NAME\ngdactl-${name} \\- what <gdactl/${name}.h> declares\n"
    ".SH DESCRIPTION\n.nf\n${text}\n.fi\n.SH SEE ALSO\n.BR gdactl (1)\n")
endforeach()
