<?xml version="1.0"?>
<ruleset name="sessiongate">
    <file>sessiongate.php</file>
    <rule ref="PSR12">
        <!-- An auto_prepend_file is one file that both declares and runs. -->
        <exclude name="PSR1.Classes.ClassDeclaration.MultipleClasses"/>
        <exclude name="PSR1.Files.SideEffects"/>
    </rule>
</ruleset>
