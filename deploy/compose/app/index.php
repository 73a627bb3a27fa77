<?php

session_start();
$_SESSION['visits'] = ($_SESSION['visits'] ?? 0) + 1;

header('Content-Type: text/plain');
echo "Visit {$_SESSION['visits']}, served by ", gethostname(), "\n";
