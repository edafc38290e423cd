#include "comm/shm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>

namespace isoshard::shm {
namespace {

// A record lock belongs to one process: the kernel drops it when that process dies, and forked children, such
// as DataLoader workers, do not inherit it. An open socket would outlive a rank in its children.
struct flock presence_lock(int rank) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
}

}  // namespace

Descriptor Segment::create_file() {
  Descriptor file(checked(::memfd_create("isoshard", MFD_CLOEXEC), "create shared memory"));
  checked(::fchmod(file.number(), S_IRUSR | S_IWUSR), "protect shared memory");
  return file;
}

// The mapping is as large as the host's memory, so it never has to move. Only what is reserved costs anything.
Segment::Segment(Descriptor file, int rank)
    : file_(std::move(file)),
      page_map_(::open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC)),
      capacity_(::sysconf(_SC_PHYS_PAGES) * page_bytes()) {
  struct flock lock = presence_lock(rank);
  checked(::fcntl(file_.number(), F_SETLK, &lock), "lock shared memory");
  const auto map = [&](int sharing) {
    return ::mmap(nullptr, capacity_, PROT_READ | PROT_WRITE, sharing | MAP_NORESERVE, file_.number(), 0);
  };
  void* data = map(MAP_SHARED);
  void* private_data = data == MAP_FAILED ? MAP_FAILED : map(MAP_PRIVATE);
  if (private_data == MAP_FAILED) {
    const int error = errno;
    if (data != MAP_FAILED) ::munmap(data, capacity_);
    throw std::system_error(error, std::generic_category(), "map shared memory");
  }
  data_ = static_cast<char*>(data);
  private_data_ = static_cast<char*>(private_data);
}

Segment::~Segment() {
  ::munmap(data_, capacity_);
  ::munmap(private_data_, capacity_);
}

char* Segment::data() const { return data_; }

// Dropping the pages and faulting them in again costs ten times as much as looking, and writes are rare.
void Segment::forget_private_writes(std::int64_t offset, std::int64_t bytes) const noexcept {
  if (may_have_private_pages(private_data_ + offset, bytes)) ::madvise(private_data_ + offset, bytes, MADV_DONTNEED);
}

bool Segment::may_have_private_pages(const char* first, std::int64_t bytes) const {
  // The bits of an entry in the kernel's page map.
  constexpr std::uint64_t kPresentOrSwapped = std::uint64_t{3} << 62;
  constexpr std::uint64_t kOfTheFile = std::uint64_t{1} << 61;
  constexpr std::int64_t kEntryBytes = sizeof(std::uint64_t);
  const auto is_private = [](std::uint64_t page) {
    return (page & kPresentOrSwapped) != 0 && (page & kOfTheFile) == 0;
  };
  std::array<std::uint64_t, 1024> pages;
  std::int64_t next = reinterpret_cast<std::intptr_t>(first) / page_bytes();
  for (const std::int64_t end = next + bytes / page_bytes(); next < end; next += std::ssize(pages)) {
    const std::int64_t count = std::min<std::int64_t>(end - next, std::ssize(pages));
    if (::pread(page_map_.number(), pages.data(), count * kEntryBytes, next * kEntryBytes) != count * kEntryBytes ||
        std::any_of(pages.begin(), pages.begin() + count, is_private)) {
      return true;
    }
  }
  return false;
}

void Segment::reserve(std::int64_t bytes) {
  if (bytes <= reserved_) return;
  int error = ENOMEM;
  if (bytes <= capacity_) {
    do {
      error = ::posix_fallocate(file_.number(), reserved_, bytes - reserved_);
    } while (error == EINTR);
  }
  if (error != 0) throw std::system_error(error, std::generic_category(), "grow shared memory");
  reserved_ = bytes;
}

void Segment::shrink(std::int64_t bytes, bool hand_back) {
  if (bytes >= reserved_) return;
  if (hand_back) checked(::ftruncate(file_.number(), bytes), "shrink shared memory");
  reserved_ = bytes;
}

bool Segment::is_present(int other_rank) const {
  struct flock lock = presence_lock(other_rank);
  checked(::fcntl(file_.number(), F_GETLK, &lock), "look for a peer");
  return lock.l_type != F_UNLCK;
}

}  // namespace isoshard::shm
