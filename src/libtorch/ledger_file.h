// The file of a C++ run's ledger, on rank 0. It only grows, and never hides the whole of another run.
#pragma once

#include <cstdio>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "isoshard/ledger_lines.h"

namespace isoshard {

class LedgerFile {
 public:
  using Arrays = Named<std::vector<std::uint32_t>>;

  explicit LedgerFile(std::filesystem::path path);

  // `arrays` begin with the weights, and end with the update. `line` is the whole step's.
  void append(const std::string& header, std::int64_t step, const Arrays& arrays, const std::string& line);

 private:
  // Hashes of a step that the file has.
  struct Earlier {
    std::size_t update;
    std::size_t all;
  };

  void read_steps();

  std::filesystem::path path_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> stream_{nullptr, std::fclose};
  std::map<std::int64_t, Earlier> earlier_;  // Until this run has a step that the file lacks.
  std::optional<bool> is_resumed_;
  bool has_header_ = false;
};

}  // namespace isoshard
