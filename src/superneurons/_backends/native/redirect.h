/* Points one loaded library's import of a function somewhere else. Other libraries are untouched. */
#pragma once

#include <stdbool.h>

/* `library` is a file name without its folder. False if it isn't loaded or has no such import. */
bool redirect_import(const char *library, const char *symbol, void *replacement);
