gatefuse_folder_part(backends/cpu)
