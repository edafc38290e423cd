// Keeps compiled kernels on disk, since compiling them takes every process of every job several seconds.
//
// Any number of processes, on any hosts, may use one folder at once. A file gets its name only when it is whole, and
// begins with the hash of the rest.
#pragma once

#include <functional>
#include <string>

namespace isoshard {

// What `compile` gives, which `key` must determine. A damaged file is replaced, and a folder that cannot be written
// costs only time. The folder is ISOSHARD_CACHE, or else `isoshard` in the user's cache.
std::string cached_on_disk(const std::string& key, const std::function<std::string()>& compile);

}  // namespace isoshard
