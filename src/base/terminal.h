// What the command asks before it draws progress.
#pragma once

namespace gatefuse {

// The width of the terminal on standard error. 0 if there is none, or it cannot redraw a line.
int terminal_columns();

}  // namespace gatefuse
