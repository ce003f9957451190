#include "guard.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <time.h>

static atomic_uint generation; /* odd while a range is guarded */
static struct sigaction previous;
static atomic_bool has_passed_on;
/* The default model may allocate on first use, which a signal handler must not. */
static _Thread_local unsigned retried_at __attribute__((tls_model("initial-exec")));

/* Returning runs the faulting instruction again. A signal may arrive after its guard has ended, so
 * any fault is retried once for each guard, and only then is it someone else's. */
static void on_fault(int signal_number, siginfo_t *info, void *context) {
    (void)context;
    unsigned now = generation;
    bool is_bad_access = info->si_code == SEGV_ACCERR || info->si_code == SEGV_MAPERR;
    if (is_bad_access && (now % 2 || now != retried_at)) {
        retried_at = now;
        while (now % 2 && generation == now) nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL);
        return;
    }
    /* The previous handler may itself pass signals back to us. */
    if (atomic_exchange(&has_passed_on, true)) signal(SIGSEGV, SIG_DFL);
    else sigaction(SIGSEGV, &previous, NULL);
    if (info->si_code <= 0) raise(signal_number);
}

/* Others, such as Python's faulthandler, may have replaced the handler since last time. */
static bool install_handler(void) {
    struct sigaction present, ours = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    if (sigaction(SIGSEGV, NULL, &present)) return false;
    if (present.sa_sigaction == on_fault) return true;
    has_passed_on = false;
    return sigaction(SIGSEGV, &ours, &previous) == 0;
}

bool guard_begin(char *start, size_t size) {
    if (!install_handler()) return false;
    generation++;
    if (mprotect(start, size, PROT_READ) == 0) return true;
    guard_undo(start, size);
    return false;
}

void guard_end(void) { generation++; }

void guard_undo(char *start, size_t size) {
    mprotect(start, size, PROT_READ | PROT_WRITE);
    guard_end();
}
