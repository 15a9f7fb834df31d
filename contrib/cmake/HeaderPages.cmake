# Writes the man3 pages from the public headers. It runs at install time, with SOURCE, PAGES and
# GDA_VERSION set. A comment and the declarations right below it make one page: the comment's first
# clause is the summary, and its text from "Returns" on is the return value. Each header is a page
# too, for its types and constants. A function that each target defines for itself has its
# prototype, indented, at the end of its comment.

set(COMMENT "/\\*([^*]|\\*[^/])*\\*/")

# Turns C comments into roff paragraphs, with `arguments` in italics.
function(to_prose variable)
  string(REGEX REPLACE "\n?/\\*|\\*/" "" text "${${variable}}")
  string(REPLACE "\n *\n * " "\n.PP\n" text "${text}")
  string(REPLACE "\n * " " " text "${text}")
  string(REGEX REPLACE "`([^`]*)`" "\\\\fI\\1\\\\fP" text "${text}")
  string(STRIP "${text}" text)
  set(${variable} "${text}" PARENT_SCOPE)
endfunction()

function(write_page name title body)
  string(REPLACE "<semicolon>" ";" page "${title}\n${body}.BR gdactl (1)\n")
  string(REPLACE "-" "\\-" page "${page}")
  file(WRITE ${PAGES}/${name}.3
    ".TH ${name} 3 \"\" \"gdactl ${GDA_VERSION}\"\n.nh\n.ad l\n.SH NAME\n${page}")
endfunction()

# Uses the caller's `header`, `notes` and `all`.
function(write_call_page entry)
  string(REGEX MATCH "^\n${COMMENT}" about "${entry}")
  string(REPLACE "${about}" "" code "${entry}")
  string(REGEX MATCHALL "gda_[a-z0-9_]+\\(" names "${code}")
  string(REPLACE "(" "" names "${names}")
  list(REMOVE_DUPLICATES names)
  to_prose(about)
  string(REGEX MATCH "^[^.:]*" summary "${about}")

  set(result "GDA_OK, or one of the errors that gdactl-types(3) lists.")
  if(about MATCHES "^(.*) (Returns .*)")
    set(about "${CMAKE_MATCH_1}")
    set(result "${CMAKE_MATCH_2}")
  elseif(code MATCHES "^\nGDA_[A-Z]+ void ")
    set(result "None.")
  elseif(code MATCHES "GDA_API")
    string(APPEND result " gda_last_error(3) then gives the cause.")
  endif()

  # Show the structs that the call takes by pointer, and refer to the calls that its comment names.
  string(REGEX MATCHALL "gda_[a-z_]+ \\*|gda_[a-z_]+" words "${code} ${about}")
  list(REMOVE_DUPLICATES words)
  list(REMOVE_ITEM words ${names})
  foreach(word ${words})
    string(REPLACE " *" "" type "${word}")
    if(word MATCHES "\\*" AND all MATCHES "(\n${COMMENT})?\ntypedef struct ${type} {[^}]*}[^\n]*")
      string(APPEND structs ".PP\n.nf${CMAKE_MATCH_0}\n.fi\n")
    elseif(all MATCHES "\n(GDA_|#define)[^(\n]*[ *]${type}\\(")
      string(APPEND see ".BR ${type} (3),\n")
    endif()
  endforeach()

  string(REGEX REPLACE "\n +" " " code "${code}")
  string(REGEX REPLACE "\n(GDA_[A-Z]+ )?" "\n.HP 4\n" code "${code}")
  list(JOIN names ", " title)
  list(POP_FRONT names first)
  write_page(${first} "${title} - ${summary}" ".SH SYNOPSIS\n.B #include <gdactl/${header}.h>${code}
.SH DESCRIPTION\n${about}\n${structs}.SH RETURN VALUE\n${result}\n.SH NOTES\n${notes}
.SH SEE ALSO\n${see}.BR gdactl-${header} (3),\n")
  foreach(name ${names})
    file(WRITE ${PAGES}/${name}.3 ".so man3/${first}.3\n")
  endforeach()
endfunction()

file(REMOVE_RECURSE ${PAGES})
file(GLOB paths ${SOURCE}/*/include/gdactl/*.h)
foreach(path ${paths})
  file(READ ${path} text)
  string(REPLACE "\\" "\\e" text "${text}")
  string(REPLACE ";" "<semicolon>" text_of_${path} "${text}") # CMake would split lists at them
  string(APPEND all "${text_of_${path}}")
endforeach()
foreach(path ${paths})
  get_filename_component(header ${path} NAME_WE)
  set(text "${text_of_${path}}")
  string(REPLACE "\n" "\n\\&" listing "${text}")
  write_page(gdactl-${header} "gdactl-${header} - what <gdactl/${header}.h> declares"
    ".SH DESCRIPTION\n.nf\n${listing}\n.fi\n.SH SEE ALSO\n")
  string(REGEX MATCH "^${COMMENT}" notes "${text}")
  to_prose(notes)
  string(REGEX REPLACE "((\n \\*     [^\n]*)+) \\*/" " */\\1" text "${text}")
  string(REGEX REPLACE "\n \\*     ([a-z])" "\nGDA_DEVICE \\1" text "${text}")
  string(REPLACE "\n *      " "\n " text "${text}")
  string(REGEX MATCHALL "\n${COMMENT}(\n(GDA_[A-Z]+ |#define gda_| )[^\n]*)+" entries "${text}")
  foreach(entry ${entries})
    write_call_page("${entry}")
  endforeach()
endforeach()
