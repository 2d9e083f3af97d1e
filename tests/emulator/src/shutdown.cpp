// A thread that asks for the GIL while Python shuts down waits there, as it does from Python 3.14 on (gh-87135).
// Older Pythons end it with pthread_exit, which aborts the process if the thread is in one of torch's destructors.
// Autograd's thread may still be freeing tensors when a job ends, so on a busy host any test could fail at its exit.
#include "nogpu.h"

#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

API void pthread_exit(void* result) {
  static auto real_exit = (decltype(&pthread_exit))dlsym(RTLD_NEXT, "pthread_exit");
  auto is_finalizing = (int (*)())dlsym(RTLD_DEFAULT, "Py_IsFinalizing");
  if (!is_finalizing) is_finalizing = (int (*)())dlsym(RTLD_DEFAULT, "_Py_IsFinalizing");  // its name before 3.13
  while (is_finalizing && is_finalizing()) pause();
  real_exit(result);
  __builtin_unreachable();
}
