// Calls a kernel on files, which it changes in place:
//   call_kernel LIBRARY FUNCTION ARGUMENT... -- BUFFER...
// The kernel gets the list of buffers, then the arguments. Each is a number or an absolute path.
#include <dlfcn.h>
#include <err.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static intptr_t value_of(const char* word) {
  if (word[0] != '/') return atol(word);
  int file = open(word, O_RDWR);
  void* data = mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (data == MAP_FAILED) err(1, "%s", word);
  return (intptr_t)data;
}

int main(int count, char** words) {
  void* library = dlopen(words[1], RTLD_NOW);
  void* kernel = library ? dlsym(library, words[2]) : nullptr;
  if (!kernel) errx(1, "%s", dlerror());
  ((void (*)(void*, int))dlsym(library, "Configure"))(dlsym(library, "ShareOut"), 2);

  intptr_t a[5] = {}, *buffers = (intptr_t*)calloc(count, sizeof(intptr_t));
  int next = 3;
  for (int i = 0; strcmp(words[next], "--"); i++) a[i] = value_of(words[next++]);
  for (int i = 0; ++next < count; i++) buffers[i] = value_of(words[next]);
  typedef void Kernel(intptr_t*, intptr_t, intptr_t, intptr_t, intptr_t, intptr_t);
  ((Kernel*)kernel)(buffers, a[0], a[1], a[2], a[3], a[4]);
}
