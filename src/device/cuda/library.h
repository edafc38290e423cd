// A shared library that is opened while the program runs, so that the build needs neither it nor its headers.
#pragma once

#include <dlfcn.h>

#include <array>
#include <climits>
#include <filesystem>
#include <stdexcept>
#include <string>

namespace isoshard {

// It is never closed.
class Library {
 public:
  explicit Library(const std::string& name) : handle_(dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL)) {
    if (handle_ == nullptr) throw std::runtime_error(dlerror());
  }

  std::filesystem::path folder() const {
    std::array<char, PATH_MAX> origin{};
    if (dlinfo(handle_, RTLD_DI_ORIGIN, origin.data()) != 0) throw std::runtime_error(dlerror());
    return origin.data();
  }

  // The libraries that it depends on are searched too.
  bool has(const char* name) const { return dlsym(handle_, name) != nullptr; }

  template <typename Signature>
  Signature* function(const char* name) const {
    void* const address = dlsym(handle_, name);
    if (address == nullptr) throw std::runtime_error(dlerror());
    return reinterpret_cast<Signature*>(address);
  }

 private:
  void* handle_;
};

// The library that has this function.
inline std::filesystem::path file_of(const void* function) {
  Dl_info place{};
  if (dladdr(function, &place) == 0) throw std::runtime_error("a loaded library could not be found");
  return place.dli_fname;
}

}  // namespace isoshard
