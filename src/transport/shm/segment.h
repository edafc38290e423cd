// Memory that the ranks of one host share. It has no name, so nothing outlives the last process that holds it.
#pragma once

#include <cstdint>

#include "transport/shm/descriptor.h"

namespace isoshard::shm {

class Segment {
 public:
  static Descriptor create_file();

  // Maps the file, and marks `rank` as present for as long as this object and its process live.
  Segment(Descriptor file, int rank);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  char* data() const;

  // Backs the first `bytes` with memory, so that a shortage is an error here and not a SIGBUS later.
  void reserve(std::int64_t bytes);

  // Every rank forgets what lies past `bytes`. One of them also hands it back to the system.
  void shrink(std::int64_t bytes, bool hand_back);

  bool is_present(int other_rank) const;

 private:
  Descriptor file_;
  std::int64_t capacity_;
  std::int64_t reserved_ = 0;
  char* data_ = nullptr;
};

}  // namespace isoshard::shm
