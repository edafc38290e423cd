// Keeps compiled kernels on disk, since compiling them takes every process of every job several seconds.
//
// Any number of processes, on any hosts, may use one folder at once. A file gets its name only when it is whole, and
// begins with the hash of the rest.
#include <c10/util/hash.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "device/cuda/loader.h"

namespace isoshard {
namespace {

// Empty if the user has no home.
std::filesystem::path cache_folder() {
  for (const auto& [variable, below] :
       {std::pair{"ISOSHARD_CACHE", ""}, {"XDG_CACHE_HOME", "isoshard"}, {"HOME", ".cache/isoshard"}}) {
    const char* const value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return std::filesystem::path(value) / below;
  }
  return {};
}

// Empty unless the file is sound. It holds code, so it must also be this user's own.
std::string read_cached(const std::filesystem::path& file) {
  struct stat status {};
  if (stat(file.c_str(), &status) != 0 || status.st_uid != geteuid()) return {};
  std::ifstream stream(file, std::ios::binary);
  std::string hash;
  std::getline(stream, hash);
  std::ostringstream rest;
  rest << stream.rdbuf();
  return c10::sha1(rest.str()).str() == hash ? rest.str() : "";
}

void write_cached(const std::filesystem::path& file, const std::string& bytes) {
  std::error_code failure;
  std::filesystem::create_directories(file.parent_path(), failure);
  std::string draft = file.string() + ".XXXXXX";
  const int descriptor = mkstemp(draft.data());
  if (descriptor < 0) return;
  const std::string contents = c10::sha1(bytes).str() + '\n' + bytes;
  const bool is_whole = write(descriptor, contents.data(), contents.size()) == std::ssize(contents);
  if (close(descriptor) == 0 && is_whole) std::filesystem::rename(draft, file, failure);
  std::filesystem::remove(draft, failure);
}

}  // namespace

std::string cached_on_disk(const std::string& key, const std::function<std::string()>& compile) {
  const std::filesystem::path folder = cache_folder();
  if (folder.empty()) return compile();
  const std::filesystem::path file = folder / ("kernels-v1-" + c10::sha1(key).str());
  std::string bytes = read_cached(file);
  if (bytes.empty()) write_cached(file, bytes = compile());
  return bytes;
}

}  // namespace isoshard
