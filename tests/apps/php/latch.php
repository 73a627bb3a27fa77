<?php

/** Blocks the request until the test creates the file named by the `latch` parameter. */
function wait_for_latch(): void
{
    if (isset($_GET['latch'])) {
        touch("$_GET[latch].reached");
        while (!file_exists($_GET['latch'])) {
            usleep(5000);
        }
    }
}
