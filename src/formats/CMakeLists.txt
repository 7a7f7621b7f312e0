# Each name is a struct in gatefuse::formats and, in lower case, its header.
set(GATEFUSE_FORMATS Q4_K Q5_K Q6_K Q2_K Q3_K Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 IQ4_NL IQ4_XS MXFP4 IQ3_S IQ3_XXS IQ2_S
    IQ2_XS IQ2_XXS IQ1_S IQ1_M Q2_0 Q1_0 TQ2_0 TQ1_0 NVFP4 F8_E4M3 F32 F16 BF16 CACHE INTERNAL "")
if(GATEFUSE_ONLY_FORMATS)
  set(GATEFUSE_FORMATS ${GATEFUSE_ONLY_FORMATS} F32 F16 BF16 CACHE INTERNAL "")
endif()

foreach(format IN LISTS GATEFUSE_FORMATS)
  string(TOLOWER ${format} header)
  string(APPEND format_includes "#include \"formats/${header}.h\"\n")
  string(APPEND format_applications "apply(${format}) ")
endforeach()
configure_file(list.h.in ${PROJECT_BINARY_DIR}/generated/formats/list.h @ONLY)

# Makes one translation unit a format from a template, in which @FORMAT@ is the struct's name and
# @FORMAT_HEADER@ its header, and appends their paths to the named list.
function(gatefuse_per_format list_name template)
  get_filename_component(name ${template} NAME_WLE)
  foreach(FORMAT IN LISTS GATEFUSE_FORMATS)
    string(TOLOWER ${FORMAT} lower)
    set(FORMAT_HEADER formats/${lower}.h)
    configure_file(${template} ${lower}_${name} @ONLY)
    list(APPEND ${list_name} ${CMAKE_CURRENT_BINARY_DIR}/${lower}_${name})
  endforeach()
  set(${list_name} ${${list_name}} PARENT_SCOPE)
endfunction()
