#include "base/shared_library.h"

#include <dlfcn.h>

namespace gatefuse {

void* find_library_symbol(std::initializer_list<const char*> libraries, const char* symbol) {
  for (const char* name : libraries) {
    void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) continue;
    if (void* address = dlsym(library, symbol)) return address;
    dlclose(library);
  }
  return nullptr;
}

}  // namespace gatefuse
